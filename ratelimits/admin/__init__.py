"""The admin pages: thin, over ``operations``."""
