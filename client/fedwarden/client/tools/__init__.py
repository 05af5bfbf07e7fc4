"""What a site runs outside the protocol: doctor, verify, export, audit and report."""
