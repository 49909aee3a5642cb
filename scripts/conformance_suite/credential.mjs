// Loaded before the suite, which has no option for a header. It presents WAKE_TOKEN as any agent would.
import { subscribe } from "node:diagnostics_channel";

const { WAKE_TOKEN, WAKE_ORIGIN } = process.env;

subscribe("undici:request:create", ({ request }) => {
  if (new URL(request.origin).origin === WAKE_ORIGIN) request.addHeader("authorization", `Bearer ${WAKE_TOKEN}`);
});
subscribe("http.client.request.created", ({ request }) => {
  request.setHeader("authorization", `Bearer ${WAKE_TOKEN}`);
});
