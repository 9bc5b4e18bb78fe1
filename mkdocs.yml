site_name: django-ratelimits
site_description: Rate limits and sign-in lockout for Django, edited live in the admin.
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Start:
      - tutorial.md
      - recipes.md
      - examples.md
      - moving.md
  - Run:
      - proxies.md
      - stores.md
      - console.md
      - runbook.md
      - monitoring.md
      - guarantees.md
  - Reference:
      - policies.md
      - tiers.md
      - lockout.md
      - code.md
      - responses.md
      - settings.md
      - checks.md
      - limits.md
      - testing.md
      - openapi.md
  - About:
      - performance.md
      - scope.md
      - architecture.md
