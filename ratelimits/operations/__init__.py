"""What an operator can do, written once for the admin and the command line."""
