"""Building the VM image that the hardware measures."""
