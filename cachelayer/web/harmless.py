"""Names that say nothing about who is asking. Each may end in `*`. Any other name goes into the key."""

HEADERS = """
    accept accept-charset accept-encoding connection dnt from keep-alive priority purpose referer save-data
    sec-ch-* sec-fetch-* sec-gpc sec-purpose sec-speculation-tags te upgrade upgrade-insecure-requests
    http2-settings user-agent x-client-data x-moz x-purpose proxy-connection postman-token early-data

    forwarded via x-forwarded-for x-forwarded-server x-original-forwarded-for x-real-ip x-client-ip
    true-client-ip cf-connecting-ip cf-connecting-ipv6 cf-pseudo-ipv4 fastly-client-ip fly-client-ip
    do-connecting-ip x-azure-clientip x-azure-socketip x-envoy-external-address x-vercel-forwarded-for
    cloudfront-viewer-address cdn-loop

    traceparent tracestate baggage b3 x-b3-* sentry-trace x-datadog-* newrelic x-newrelic-* uber-trace-id
    request-id request-context x-request-id x-correlation-id x-request-start x-queue-start x-amzn-trace-id
    x-amz-cf-id x-cloud-trace-context cf-ray cf-request-id cf-ew-via fastly-ff fastly-client x-timer x-varnish
    akamai-origin-hop fly-request-id fly-region x-azure-ref x-azure-requestchain x-vercel-id
    x-envoy-attempt-count x-envoy-expected-rq-timeout-ms x-envoy-internal connect-time total-route-time
"""

COOKIES = """
    _ga _ga_* _gid _gat _gat_* _gac_* _gcl_* _dc_gtm_* __utm* __gads __gpi __eoi _fbp _fbc _uetsid _uetvid
    _clck _clsk _hj* _pk_* mtm_* _ym_* __hs* hubspotutk ajs_anonymous_id amp_* AMP_* mp_* _pin_unauth _ttp
    _tt_enable_cookie _rdt_uuid _scid li_fat_id s_cc s_sq s_fid s_vi AMCV_* AMCVS_* _dd_s
    cachelayer_room_*
    __cf_bm __cflb _cfuvid cf_clearance AWSALB AWSALBCORS AWSALBTG AWSALBTGCORS GCLB ARRAffinity*
"""

QUERY = """
    utm_* gclid gclsrc gbraid wbraid gad_source gad_campaignid dclid srsltid _ga _gl fbclid msclkid twclid
    ttclid igshid li_fat_id yclid mc_cid mc_eid mkt_tok _hsenc _hsmi mtm_* pk_campaign pk_kwd
"""

ADDRESS_HEADERS = "host x-forwarded-host x-forwarded-port x-forwarded-prefix x-forwarded-proto"
"""Part of the URL, so in the key of a public page too."""

IMPERSONAL_HEADERS = """
    accept-language content-type origin range if-range x-requested-with hx-* turbo-frame x-inertia*
    x-forwarded-scheme x-forwarded-ssl x-scheme cf-visitor cf-ipcountry cloudfront-* fastly-ssl
    fly-forwarded-*
"""
"""In the key, since middleware may act on them, but no sign of credentials."""

CACHE_HEADERS = "if-none-match if-modified-since cache-control pragma"
"""Addressed to the cache. The view never sees them, so it always makes a whole page."""

CONTEXT_PACKAGES = """
    anyio asgiref cachelayer fastapi flask numpy pydantic sniffio sqlmodel starlette trio
    asgi_correlation_id auditlog ddtrace django_guid elasticapm loguru opentelemetry sentry_sdk structlog
"""
"""The context variables that these define are for their own workings, or for logs and traces."""

CONTEXT_NAMES = (
    "cachelayer_* flask.* structlog_* datadog_* ddtrace.* numpy.* current_allocator *warnings_context"
)
"""Context variables that are made in C or at run time, or that are too common to look up."""

REQUEST_IDS = "request_id x_request_id correlation_id x_correlation_id trace_id span_id traceparent"
"""Context variables and their items, also in spellings such as `X-Request-ID` and `request_id_var`."""
