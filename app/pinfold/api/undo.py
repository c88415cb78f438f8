"""Management routes: undo."""

from pinfold.api.management import management_router

router = management_router("undo")
