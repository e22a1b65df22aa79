"""The mixers other than plain attention, which is in `layers`."""
