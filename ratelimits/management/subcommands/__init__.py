"""One module for each subcommand of ``manage.py ratelimits``.

Its name is the subcommand's and its docstring is the help. It has ``add_arguments(parser)`` if it takes
any, and ``run(command, **options)``.
"""
