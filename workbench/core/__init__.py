"""What every part needs: errors, files, the hub, display, progress and jobs."""
