"""What a run reports and watches while it trains."""
