"""What makes an example site a demo: the home page, sample users and simulated traffic."""
