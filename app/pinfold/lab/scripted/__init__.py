"""A scripted stand-in for a model server, which speaks Chat Completions, Messages and Responses."""

from pinfold.lab.scripted.backend import Answer, Script, ScriptedBackend, calling
from pinfold.lab.scripted.received import MODEL, Received, count

__all__ = ["MODEL", "Answer", "Received", "Script", "ScriptedBackend", "calling", "count"]
