"""Starting, stopping, forking and exiting, and who this process is."""
