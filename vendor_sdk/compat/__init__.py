"""The only code that uses other libraries' private names: a module for each library."""
