"""Notices that a rank makes no progress, and says where it stands."""
