from django.conf import settings
from django.db import models
from rest_framework_api_key.models import AbstractAPIKey


class PartnerKey(AbstractAPIKey):
    pass


class OwnToken(models.Model):
    """A site's own model with one token for each user."""

    # This app has no migrations, so its tables are made before the users'.
    owner = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, db_constraint=False)

    def __str__(self):
        return str(self.owner)
