"""What every feature uses: options, the run folder, stored results and their migrations, reports and errors."""
