"""The ``ratelimits.refusals`` log."""

import logging

from ratelimits.engine.activity_documents import Refused
from ratelimits.utils.log import Quota

logger = logging.getLogger("ratelimits.refusals")
_quota = Quota(30)


def log_refusal(record: Refused, policy_name: str, request_id: str) -> None:
    """Once a minute for each policy and caller, so that a flood of requests is no flood of lines."""
    if not _quota.admits((record.policy, record.idents)):
        return
    logger.log(
        logging.INFO if record.shadow else logging.WARNING,
        "%s: status=%s policy=%s caller=%s route=%r request_id=%s",
        "Would refuse" if record.shadow else "Refused",
        record.status,
        policy_name or "-",
        record.idents,
        record.route,
        request_id,
        extra={
            "status_code": record.status,
            "policy": policy_name,
            "caller": record.idents,
            "address": record.address,
            "user_pk": record.user_pk,
            "route": record.route,
            "shadow": record.shadow,
            "request_id": request_id,
        },
    )
