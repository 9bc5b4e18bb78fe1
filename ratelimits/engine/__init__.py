"""From a caller and its policies to a decision. Nothing here knows of HTTP responses."""
