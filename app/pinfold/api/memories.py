"""Management routes: memories."""

from pinfold.api.management import management_router

router = management_router("memories")
