"""The inspector's routes, a module for each page or group of pages."""
