"""System checks. Importing a module here registers its checks."""
