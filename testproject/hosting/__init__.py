"""A hosting API: API keys, costs, calendar windows and a responder of its own."""
