"""Three example sites, and the demo page that they share."""
