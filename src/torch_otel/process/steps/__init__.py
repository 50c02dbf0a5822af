"""Cuts a rank's work into steps, and says where each step's time went."""
