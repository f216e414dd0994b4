"""Write-through and write-behind: a table of the application's, read and written by key."""
