return latest_position()
