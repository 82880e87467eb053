"""What a vendor does with a whole home: managing, backing up and listing it."""
