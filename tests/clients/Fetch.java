import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.HexFormat;
import java.util.Scanner;

/** Sends each line's request with HttpClient's defaults. tests/callers.py has the lines' form. */
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        for (var lines = new Scanner(System.in); lines.hasNextLine(); ) {
            var parts = lines.nextLine().split("\t");
            var bytes = HexFormat.of().parseHex(parts[2]);
            var body = bytes.length == 0 ? BodyPublishers.noBody() : BodyPublishers.ofByteArray(bytes);
            if (parts[3].equals("chunked")) {
                body = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(bytes));
            }
            var request = HttpRequest.newBuilder(URI.create(parts[1])).method(parts[0], body);
            request.expectContinue(parts[3].equals("expect"));
            for (int place = 4; place < parts.length; place += 2) {
                request.header(parts[place], parts[place + 1]);
            }
            var response = client.send(request.build(), BodyHandlers.ofString());
            System.out.println(String.join(
                "\t",
                String.valueOf(response.statusCode()),
                String.join(",", response.headers().allValues("date")),
                String.join(",", response.headers().allValues("cache-control")),
                response.body()));
        }
    }
}
