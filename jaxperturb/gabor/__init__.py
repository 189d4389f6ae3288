"""The Gabor layer, its Lipschitz constants, and the networks of its paper."""
