//! What every request passes before it is routed: its Host, its Origin and its token.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use axum::extract::{Query, Request, State};
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Redirect, Response};
use cookie::time::Duration;
use cookie::{Cookie, SameSite};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use url::{Host, Url};

use super::reply::Failure;
use super::token;
use crate::replicas::host_name;

const HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
        form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub struct Guard {
    token: String,
    for_one_use: Mutex<Option<String>>,
    /// Browsers share a host's cookies among its ports, so each workspace has its own.
    cookie_name: String,
    /// Beside any IP address, which no other site can point at this machine as it can a name.
    host_names: Vec<String>,
    public_url: Option<Url>,
}

impl Guard {
    pub fn new(token: String, host: &str, bound: SocketAddr, public_url: Option<&Url>) -> Self {
        let mut host_names = vec!["localhost".to_owned(), host.to_owned()];
        host_names.extend(public_url.and_then(Url::host_str).map(str::to_owned));
        if !bound.ip().is_loopback() {
            host_names.extend([host_name(), format!("{}.local", host_name())]);
        }
        let cookie_name = format!("lorakiln-{:.8x}", Sha256::digest(&token));
        Self { token, for_one_use: Mutex::new(None), cookie_name, host_names, public_url: public_url.cloned() }
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn token_for_one_use(&self) -> String {
        self.for_one_use.lock().unwrap_or_else(PoisonError::into_inner).insert(token::random()).clone()
    }

    fn knows_host(&self, headers: &HeaderMap) -> bool {
        let url = text(headers, "host").and_then(|host| Url::parse(&format!("http://{host}")).ok());
        match url.as_ref().filter(|url| url.username().is_empty()).and_then(Url::host) {
            Some(Host::Domain(name)) => self.host_names.iter().any(|known| known.eq_ignore_ascii_case(name)),
            address => address.is_some(),
        }
    }

    /// Another site's page may only link here. A request with neither header is no browser's.
    fn is_from_own_page(&self, request: &Request) -> bool {
        let headers = request.headers();
        let is_own = |origin: &str| {
            let authority = origin.split_once("://").map(|(_, authority)| authority);
            authority.is_some() && [text(headers, "host"), text(headers, "x-forwarded-host")].contains(&authority)
                || self.public_url.as_ref().is_some_and(|url| url.origin().ascii_serialization() == origin)
        };
        match text(headers, "sec-fetch-site") {
            // No page can set this header, and it is right even behind a proxy that rewrites Host.
            Some("same-origin") => true,
            Some("same-site" | "cross-site") => {
                request.method() == Method::GET && text(headers, "sec-fetch-mode") == Some("navigate")
            }
            _ => headers.get(header::ORIGIN).is_none_or(|origin| origin.to_str().is_ok_and(is_own)),
        }
    }

    fn has_token_in_headers(&self, headers: &HeaderMap) -> bool {
        let authorization = text(headers, "authorization").and_then(|value| value.split_once(' '));
        let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let lines = headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
        let mut cookies = lines.flat_map(Cookie::split_parse).flatten();
        bearer.is_some_and(|(_, given)| is_same(given.trim(), &self.token))
            || cookies.any(|cookie| cookie.name() == self.cookie_name && is_same(cookie.value(), &self.token))
    }

    fn has_token_in_query(&self, request: &Request) -> bool {
        let query = Query::<HashMap<String, String>>::try_from_uri(request.uri());
        let Some(given) = query.as_ref().ok().and_then(|query| query.get("token")).map(|given| given.trim()) else {
            return false;
        };
        let mut for_one_use = self.for_one_use.lock().unwrap_or_else(PoisonError::into_inner);
        is_same(given, &self.token) || for_one_use.take_if(|own| is_same(given, own)).is_some()
    }

    /// With no path of its own, it holds for the folder of the address that the browser sees, prefix and all.
    fn cookie(&self, headers: &HeaderMap) -> Option<HeaderValue> {
        let is_public = |url: &Url| text(headers, "host").is_some_and(|host| Some(host) == url.host_str());
        let is_https = text(headers, "x-forwarded-proto") == Some("https")
            || self.public_url.as_ref().is_some_and(|url| url.scheme() == "https" && is_public(url));
        let cookie = Cookie::build((&self.cookie_name, &self.token)).http_only(true).same_site(SameSite::Lax);
        cookie.secure(is_https).max_age(Duration::days(90)).to_string().parse().ok()
    }

    async fn answer(&self, mut request: Request, next: Next) -> Response {
        if !self.knows_host(request.headers()) {
            let why = "lorakiln does not know this host name. Start it with --public_url and the address that is in your browser.";
            return Failure::new(StatusCode::FORBIDDEN, why).into_response();
        }
        if !self.is_from_own_page(&request) {
            let why = "This request comes from another site's page. Behind a proxy, start lorakiln with --public_url.";
            return Failure::new(StatusCode::FORBIDDEN, why).into_response();
        }
        let has_new_token = self.has_token_in_query(&request);
        if !has_new_token && !self.has_token_in_headers(request.headers()) {
            return ask_for_token(request.headers());
        }
        let cookie = self.cookie(request.headers()).filter(|_| has_new_token);

        // Some proxies take their prefix off, and some leave it on.
        let prefix = self.public_url.as_ref().map_or("", |url| url.path().trim_end_matches('/'));
        let rest =
            request.uri().path_and_query().and_then(|whole| whole.as_str().strip_prefix(prefix)).map(str::to_owned);
        let mut response = match rest {
            Some(rest) if rest.is_empty() || rest.starts_with('?') => {
                Redirect::to(&format!("{prefix}/")).into_response()
            }
            rest => {
                if let Some(uri) = rest.filter(|rest| rest.starts_with('/')).and_then(|rest| rest.parse().ok()) {
                    *request.uri_mut() = uri;
                }
                next.run(request).await
            }
        };
        response.headers_mut().extend(cookie.map(|cookie| (header::SET_COOKIE, cookie)));
        response
    }
}

pub async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = guard.answer(request, next).await;
    for (name, value) in HEADERS {
        response.headers_mut().entry(HeaderName::from_static(name)).or_insert(HeaderValue::from_static(value));
    }
    response
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn is_same(given: &str, token: &str) -> bool {
    given.as_bytes().ct_eq(token.as_bytes()).into()
}

fn ask_for_token(headers: &HeaderMap) -> Response {
    let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
    if text(headers, "accept").is_some_and(|accepted| accepted.starts_with("text/html")) {
        return (StatusCode::UNAUTHORIZED, challenge, Html(include_str!("token.html"))).into_response();
    }
    let why = "The token is missing or wrong. Open the address that `lorakiln ui` printed, or send `Authorization: Bearer TOKEN`.";
    (challenge, Failure::new(StatusCode::UNAUTHORIZED, why)).into_response()
}
