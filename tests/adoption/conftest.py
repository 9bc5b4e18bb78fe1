import pytest
from django.core.cache import cache
from rest_framework.throttling import SimpleRateThrottle
from rest_framework.views import APIView


@pytest.fixture
def drf(settings, monkeypatch):
    """Sets DRF's throttle settings, and the class attributes that DRF copies from them at import."""

    def configure(classes, rates, **others):
        monkeypatch.setattr(APIView, "throttle_classes", classes)
        monkeypatch.setattr(SimpleRateThrottle, "THROTTLE_RATES", rates)
        for cls in classes:  # The setting takes only dotted paths.
            monkeypatch.setitem(globals(), cls.__name__, cls)
        paths = [f"{__name__}.{cls.__name__}" for cls in classes]
        ours = {"DEFAULT_THROTTLE_CLASSES": paths, "DEFAULT_THROTTLE_RATES": rates}
        settings.REST_FRAMEWORK = settings.REST_FRAMEWORK | ours | others
        cache.clear()

    return configure
