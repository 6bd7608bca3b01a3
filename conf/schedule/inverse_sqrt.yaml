name: inverse_sqrt
