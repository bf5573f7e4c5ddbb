"""What every layer uses: options that check themselves, files, and the choice of tuning."""
