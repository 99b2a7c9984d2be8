"""The SOC's web console and its JSON API."""
