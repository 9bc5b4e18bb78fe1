import uuid

from django.contrib.auth.base_user import AbstractBaseUser, BaseUserManager
from django.db import models


class Member(AbstractBaseUser):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    address = models.EmailField(unique=True)

    USERNAME_FIELD = "address"
    objects = BaseUserManager()


class Router:
    """Members have a database of their own, and the replica of the other never catches up."""

    def db_for_read(self, model, **hints):
        return "members" if model is Member else "replica"

    def db_for_write(self, model, **hints):
        return "members" if model is Member else "default"
