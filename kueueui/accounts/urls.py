from django.urls import path

from kueueui.accounts import oidc, views

PROVIDER_KWARGS = {"provider_id": "oidc"}

urlpatterns = [
    path("sign-in/", views.sign_in, name="sign-in"),
    path(
        "sign-in/oidc/",
        oidc.dispatch_allauth_view,
        PROVIDER_KWARGS | {"view_name": "login"},
        name="openid_connect_login",
    ),
    path(
        "sign-in/oidc/callback/",
        oidc.dispatch_allauth_view,
        PROVIDER_KWARGS | {"view_name": "callback"},
        name="openid_connect_callback",
    ),
    path("sign-out/", views.sign_out, name="sign-out"),
]
