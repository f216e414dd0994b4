"""What a statement reads and writes. Nothing here touches a database."""
