"""What runs on the devices: pure functions of one state."""
