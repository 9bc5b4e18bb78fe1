"""A request's way through the limiter, shared by the middleware, the throttle and the decorator."""
