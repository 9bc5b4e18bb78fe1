site_name: django-ratelimits
site_description: Rate limits and sign-in lockout for Django, which you edit in the admin while the site runs.
theme:
  name: readthedocs
  highlightjs: false
extra_css:
  - tables.css
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Overview: index.md
  - Getting started:
      - tutorial.md
      - recipes.md
      - metered.md
      - ninja.md
      - examples.md
      - moving.md
  - Deploying and operating:
      - proxies.md
      - stores.md
      - tenants.md
      - replay.md
      - console.md
      - runbook.md
      - monitoring.md
      - guarantees.md
      - uninstall.md
  - Reference:
      - policies.md
      - tiers.md
      - lockout.md
      - code.md
      - responses.md
      - settings.md
      - checks.md
      - size-limits.md
      - testing.md
      - openapi.md
  - About:
      - performance.md
      - scope.md
      - architecture.md
