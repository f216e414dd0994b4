"""The life of a process: forks, green threads and the threads that run the app's code."""
