"""PRO: alignment on pairs, thumbs and scores."""
