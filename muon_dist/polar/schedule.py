"""Polynomials as chains of symmetric products.

A stage is X ← q(A)·X with A = X·Xᵀ, which takes each singular value x to x·q(x²). With P₀ = A,
each product appends one matrix, and the last plus a multiple of the identity is q(A):

    Pᵢ₊₁ = alpha · Pᵢ·R + Σⱼ weights[j] · Pⱼ

With R = A this is Horner's rule, which computes any polynomial and adds one to its degree with
each product. With R = Pᵢ each product doubles the degree. Four squarings reach only some
polynomials of degree 16, but those approximate A^(-1/2) almost as well as the best of all.
"""

from dataclasses import dataclass

JORDAN = (3.4445, -4.7750, 2.0315)


@dataclass(frozen=True)
class Product:
    alpha: float
    weights: tuple[float, ...]


@dataclass(frozen=True)
class Stage:
    products: tuple[Product, ...]
    shift: float
    squares: bool = True  # R is Pᵢ, or else A


def horner(polynomial: tuple[float, ...]) -> Stage:
    """The stage for an odd polynomial, given by its coefficients of x, x³, x⁵, ..."""
    shift, *rest = polynomial
    alpha, *weights = reversed(rest + [0.0] * (2 - len(rest)))
    products = (Product(1.0 if i else alpha, (weight,)) for i, weight in enumerate(weights))
    return Stage(tuple(products), shift, squares=False)


# Two stages of degree 33 in x, printed by scripts/fit_schedule.py. One longer stage would save
# a pass over X, but its slope at zero would magnify the rounding of A in float16 without bound.
DEFAULT = (
    Stage(
        (
            Product(8, (-8.41134355,)),
            Product(2, (0.419989843, 4.91496297)),
            Product(2, (1.05515984, -0.211803579, 7.19776224)),
            Product(1.16532991, (-0.409358413, 0.235041157, 0.0689076477, 10.8265552)),
        ),
        shift=26.2864202,
    ),
    Stage(
        (
            Product(8, (-9.83417361,)),
            Product(2, (0.764706655, 7.81038029)),
            Product(2, (8.90698202, -3.83504956, 20.6163141)),
            Product(0.00990300501, (-2.14699194, 0.273763609, 0.245800288, 0.793692247)),
        ),
        shift=20.5278133,
    ),
)
