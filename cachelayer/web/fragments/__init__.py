"""What the template tags of Django and Jinja share."""
