"""What runs on the job's threads. It notes what happens, and never builds telemetry."""
