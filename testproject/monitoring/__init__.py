"""A monitoring service: budgets per team, sign-in limits and Laravel's responses."""
