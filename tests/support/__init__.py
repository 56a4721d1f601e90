"""Models, data and services that the tests share."""
