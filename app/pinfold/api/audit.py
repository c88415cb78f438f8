"""Management routes: audit."""

from pinfold.api.management import management_router

router = management_router("audit")
