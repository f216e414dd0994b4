"""The local tier: this process's bounded copies."""
