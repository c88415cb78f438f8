"""Keeps track of the databases that gateways write to, so that every test's conversations can be audited after it."""

from contextlib import closing, contextmanager

from sqlalchemy import select

from pinfold.audit.report import audit, gather
from pinfold.core.events import EVENT_TYPES
from pinfold.store.database import Database
from pinfold.store.tables import conversations, events, turns

_in_use = []
_used_by_this_test = set()


def watch_for_this_test(url):
    _used_by_this_test.add(url)


@contextmanager
def watched(url):
    """For a gateway that may outlive one test."""
    _in_use.append(url)
    watch_for_this_test(url)
    try:
        yield
    finally:
        _in_use.remove(url)


def begin_test():
    _used_by_this_test.clear()
    _used_by_this_test.update(_in_use)


def findings_since(moment):
    """What the audit finds in the conversations that have had a turn since `moment`."""
    return [finding for url in _used_by_this_test for finding in _findings(url, moment)]


def _findings(url, moment):
    recent = select(turns.c.conversation).where(turns.c.created_at >= moment)
    touched = select(conversations.c.tenant, conversations.c.key).where(conversations.c.key.in_(recent))
    with closing(Database(url)) as database, database.engine.connect() as connection:
        logged = set(connection.scalars(select(events.c.type).where(events.c.created_at >= moment).distinct()))
        assert not logged - set(EVENT_TYPES), "add these to core/event_types.py, which the manual is made from"
        for tenant, key in connection.execute(touched).all():
            report = audit(*gather(connection, tenant, key))
            yield from (*report.presence.findings, *report.attribution.findings, *report.replay.findings)
