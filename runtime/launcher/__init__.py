"""Running a measured image under QEMU, on the customer's host."""
