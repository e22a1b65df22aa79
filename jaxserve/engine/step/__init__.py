"""One step on the devices: its inputs, its programs, their state, and its outputs."""
