from testproject.settings import *  # noqa: F403
from testproject.settings import cache, database, deployment

DEMO_SITE = "hosting"
ROOT_URLCONF = "testproject.hosting.urls"
SESSION_COOKIE_NAME = "hosting"  # Browsers share cookies between ports.
DATABASES = {"default": database(DEMO_SITE)}
CACHES = {"default": cache(DEMO_SITE)}

RATELIMITS = deployment(DEMO_SITE) | {
    "KEYS": {"account": "testproject.hosting.keys.account", "client": "testproject.hosting.keys.client"},
    "COSTS": {"names": "testproject.hosting.keys.names", "critical": "testproject.hosting.keys.critical"},
    "RESPONDERS": {
        "/mcp": "testproject.hosting.responders.McpResponder",
        "GET /api/jobs/{jobId}": "testproject.hosting.responders.JobResponder",
        "/**": "testproject.hosting.responders.HostingResponder",
    },
}
