"""Turns rows and audits into what the templates show. Nothing here reads the database."""
