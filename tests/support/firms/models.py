from django_tenants.models import DomainMixin, TenantMixin


class Firm(TenantMixin):
    auto_create_schema = True


class Domain(DomainMixin):
    pass
